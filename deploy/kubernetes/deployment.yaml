apiVersion: apps/v1
kind: Deployment
metadata:
  name: pinfold
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: pinfold}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/name: pinfold}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8700"
    spec:
      enableServiceLinks: false # or the service named pinfold would overwrite PINFOLD_PORT
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 135 # open streams get 120 seconds to finish, after the pause below
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: pinfold
          image: pinfold
          args: [serve, --config, /etc/pinfold/pinfold.toml]
          envFrom:
            - secretRef: {name: pinfold}
          ports:
            - {name: http, containerPort: 8700}
          # Migrations run at start, and take minutes on a long log.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 300
          # A restart would not mend a database outage, so only readiness depends on the database.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]} # until the service has stopped sending requests here
          resources:
            requests: {cpu: 250m, memory: 768Mi}
            limits: {memory: 3Gi} # the caches, and a few of the largest bodies
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/pinfold, readOnly: true}
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: pinfold}}
        - {name: data, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
