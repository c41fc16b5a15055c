apiVersion: apps/v1
kind: Deployment
metadata:
  name: shortlist
spec:  # The autoscaler owns `replicas`.
  selector:
    matchLabels: { app: shortlist }
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 25% }
  template:
    metadata:
      labels: { app: shortlist }
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app: shortlist }
      containers:
        - name: shortlist
          image: shortlist
          # One worker for each core requested. A CPU limit would be paid for in p99.
          args: [serve, --host, 0.0.0.0, --workers, "4"]
          resources:
            requests: { cpu: "4", memory: 8Gi }
            limits: { memory: 8Gi }
          envFrom:
            - secretRef: { name: shortlist }
          ports:
            - { name: http, containerPort: 8080 }
          startupProbe:  # Up to 15 minutes to download, check and warm a release.
            httpGet: { path: /readyz, port: http }
            periodSeconds: 3
            failureThreshold: 300
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 2
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop:  # Go on serving until the Service has stopped sending.
              exec: { command: [sleep, "10"] }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: home, mountPath: /data }
            - { name: config, mountPath: /data/shortlist.toml, subPath: shortlist.toml }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: home, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
        - { name: config, configMap: { name: shortlist } }
---
apiVersion: v1
kind: Service
metadata:
  name: shortlist
spec:
  selector: { app: shortlist }
  ports:
    - { name: http, port: 80, targetPort: http }
