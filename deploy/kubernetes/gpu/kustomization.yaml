# One GPU for each replica. Its image is built with `--build-arg DEVICE=gpu`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]

patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: shortlist
      spec:
        template:
          spec:
            tolerations:
              - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
            containers:
              - name: shortlist
                image: example.invalid/shortlist:0.1.0-gpu
                args: [serve, --host, 0.0.0.0, --workers, "4", --device, cuda]
                env:
                  - { name: CUPY_CACHE_DIR, value: /tmp/cupy }
                resources:
                  limits: { nvidia.com/gpu: 1 }
