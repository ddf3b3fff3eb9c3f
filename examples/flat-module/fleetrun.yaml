version: 1
tool: tofu

clusters:
  path: clusters/{env}/{name}/cluster.yaml
  defaults: _defaults.yaml
  derive:
    inputs.cluster_name: "{{ cluster.name }}"
    inputs.environment: "{{ cluster.env }}"

# Each key of `inputs` feeds the variable of that name, in every layer that declares it.
stages:
  cluster:
    root: layers/cluster
    when: not inputs.use_existing_cluster
    spread: inputs
    backend:
      path: "{{ env.HOME }}/.local/state/fleetrun-flat-module/{{ cluster.env }}/{{ cluster.name }}/cluster.tfstate"
  rbac:
    root: layers/rbac
    needs: [cluster]
    spread: inputs
    backend:
      path: "{{ env.HOME }}/.local/state/fleetrun-flat-module/{{ cluster.env }}/{{ cluster.name }}/rbac.tfstate"
  node-groups:
    root: layers/node-groups
    needs: [rbac]
    spread: inputs
    backend:
      path: "{{ env.HOME }}/.local/state/fleetrun-flat-module/{{ cluster.env }}/{{ cluster.name }}/node-groups.tfstate"
  core-config:
    root: layers/core-config
    needs: [node-groups]
    spread: inputs
    backend:
      path: "{{ env.HOME }}/.local/state/fleetrun-flat-module/{{ cluster.env }}/{{ cluster.name }}/core-config.tfstate"

waves:
  - {name: staging, when: cluster.env == 'staging', environment: staging}
  - {name: prod, when: cluster.env == 'prod', environment: prod, approval: true}

immutable: [inputs.cni, inputs.system_node_size]
stepwise: [inputs.cluster_version]
rules:
  - assert: inputs.system_min_capacity % (inputs.zones | length) == 0
    message: system_min_capacity must divide evenly over the zones
  - assert: >-
      (inputs.cpu_pools + inputs.gpu_pools) | map(attribute='min_capacity')
      | reject('divisibleby', inputs.zones | length) | list | length == 0
    message: each pool's min_capacity must divide evenly over the zones

github:
  action: OWNER/fleetrun@COMMIT
