version: 1
tool: tofu

clusters:
  path: clusters/{env}/{region}/{name}/cluster.yaml
  defaults: _defaults.yaml
  derive:
    dns.zone: "{{ cluster.name }}.{{ cluster.region }}.{{ dns.domain }}"

stages:
  fleet:
    root: terraform/fleet
    scope: fleet
    backend:
      path: "{{ env.DEMO_STATE | default(env.HOME ~ '/.local/state/fleetrun-demo') }}/fleet.tfstate"
  cluster:
    root: terraform/cluster
    needs: [fleet]
    vars:
      doc: "{{ doc }}"
    backend:
      path: "{{ env.DEMO_STATE | default(env.HOME ~ '/.local/state/fleetrun-demo') }}/{{ cluster.name }}/cluster.tfstate"
  addons:
    root: terraform/addons
    needs: [cluster]
    vars:
      ingress: "{{ ingress }}"
    backend:
      path: "{{ env.DEMO_STATE | default(env.HOME ~ '/.local/state/fleetrun-demo') }}/{{ cluster.name }}/addons.tfstate"

waves:
  - {name: fleet, stages: [fleet]}
  - {name: staging, when: cluster.env == 'staging'}
  - {name: prod, when: cluster.env == 'prod', environment: prod, parallel: 1}

immutable: [cni]
stepwise: [kubernetes.version]
rules:
  - assert: kubernetes.version is string
    message: quote kubernetes.version, or 1.30 becomes 1.3
protect: [terraform_data]

github:
  action: OWNER/fleetrun@COMMIT
