# One GPU for each replica. docs/gpu.md says how to build the image and to supply the metric.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]

images:
  - { name: shortlist-gpu, newName: example.invalid/shortlist, newTag: 0.1.0-gpu }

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
                image: shortlist-gpu
                args: [serve, --host, 0.0.0.0, --workers, "4", --device, cuda]
                env:  # Where GKE mounts the driver. Elsewhere, the folder is ignored.
                  - { name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64 }
                resources:
                  limits: { nvidia.com/gpu: 1 }

  # The CPU idles when the GPU is the limit, so the request rate counts too. The GPU's utilisation
  # would not do: batches grow with the load, so it nears 100% long before the GPU is full.
  - target: { kind: HorizontalPodAutoscaler }
    patch: |
      - op: add
        path: /spec/metrics/-
        value:
          type: Pods
          pods:
            metric: { name: shortlist_requests_per_second }
            # A placeholder. Set it to 60% of what `shortlist load` finds that one replica holds.
            target: { type: AverageValue, averageValue: "2000" }
