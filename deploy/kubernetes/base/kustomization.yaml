# Stateless replicas. PostgreSQL and the bucket are yours to provide: see docs/scaling.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [replicas.yaml, scaling.yaml, retrain.yaml]

images:
  - { name: shortlist, newName: example.invalid/shortlist, newTag: 0.1.0 }
  - { name: shortlist-train, newName: example.invalid/shortlist, newTag: 0.1.0-train }

# Their names carry a hash, so a change to either file rolls the replicas.
configMapGenerator:
  - { name: shortlist, files: [shortlist.toml] }
secretGenerator:
  - { name: shortlist, envs: [secrets.env] }
