apiVersion: batch/v1
kind: CronJob
metadata:
  name: shortlist-retrain
spec:
  schedule: "0 3 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 0  # A release that fails its gate would only fail it again.
      template:
        spec:
          restartPolicy: Never
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            fsGroup: 10001
            seccompProfile: { type: RuntimeDefault }
          containers:
            - name: retrain
              image: shortlist-train
              # With no files, it learns from the live release's events and the journal.
              # For a model that you imported, run `shortlist releases reindex` in its place.
              command: [sh, -c, "shortlist train && shortlist releases prune --keep 3"]
              resources:
                requests: { cpu: "4", memory: 16Gi }
                limits: { memory: 16Gi }
              envFrom:
                - secretRef: { name: shortlist }
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: { drop: [ALL] }
              volumeMounts:
                - { name: home, mountPath: /data }
                - { name: config, mountPath: /data/shortlist.toml, subPath: shortlist.toml }
          volumes:
            - { name: home, emptyDir: {} }
            - { name: config, configMap: { name: shortlist } }
