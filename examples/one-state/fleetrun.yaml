version: 1
tool: tofu

clusters:
  path: clusters/{name}.yaml
  defaults: _defaults.yaml
  derive:
    spec.name: "{{ cluster.name }}"

stages:
  clusters:
    root: terraform/clusters
    scope: fleet
    vars:
      clusters: "{{ clusters | map(attribute='spec') | list }}"
    backend:
      path: "{{ env.HOME }}/.local/state/fleetrun-one-state/clusters.tfstate"
  addons:
    root: terraform/addons
    needs: [clusters]
    vars:
      # The output has every cluster's. This stage sees its own alone.
      kubeconfig: "{{ needs.clusters.kubeconfigs[cluster.name] }}"
      addons: "{{ addons }}"
    backend:
      path: "{{ env.HOME }}/.local/state/fleetrun-one-state/{{ cluster.name }}.tfstate"

waves:
  - {name: all, environment: production, approval: true}

stepwise: [spec.version]

github:
  action: OWNER/fleetrun@COMMIT
