apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: shortlist
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: shortlist }
  minReplicas: 3
  maxReplicas: 12  # Each worker may hold four connections to PostgreSQL.
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: { type: Utilization, averageUtilization: 60 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: shortlist
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: shortlist }
