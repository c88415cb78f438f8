apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: pinfold
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: pinfold}
