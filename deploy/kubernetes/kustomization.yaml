# Two replicas in front of PostgreSQL. Build and push the image, name it below, edit pinfold.toml, then:
#
#   kubectl create secret generic pinfold --from-literal=PINFOLD_DATABASE=postgresql://USER:PASSWORD@HOST/pinfold
#   pinfold key create --role admin --database postgresql://USER:PASSWORD@HOST/pinfold
#   kubectl apply -k deploy/kubernetes
#
# The key comes first, because a gateway without keys refuses to listen beyond loopback. It also signs in to
# the inspector on every replica, where the key that a pod makes for itself would work on that pod alone.
# If the backend needs a key, add PINFOLD_UPSTREAM_KEY to the secret.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - disruption-budget.yaml
configMapGenerator:
  - name: pinfold
    files: [pinfold.toml]
images:
  - name: pinfold
    newName: registry.example.com/pinfold # docker build --target slim
    newTag: slim
