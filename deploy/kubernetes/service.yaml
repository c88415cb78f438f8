apiVersion: v1
kind: Service
metadata:
  name: pinfold
  labels: {app.kubernetes.io/name: pinfold}
spec:
  selector: {app.kubernetes.io/name: pinfold}
  ports:
    - {name: http, port: 8700, targetPort: http}
