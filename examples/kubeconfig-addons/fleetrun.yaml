version: 1
tool: tofu

clusters:
  path: clusters/{env}/{name}/cluster.yaml
  defaults: _defaults.yaml

# Each state is a Secret in the cluster that it is about.
stages:
  platform:
    root: terraform/platform
    vars:
      kubeconfig: "{{ env.KUBECONFIG | default('~/.kube/config') }}"
      context: "{{ context }}"
      greeter: "{{ greeter }}"
    backend:
      config_path: "{{ env.KUBECONFIG | default('~/.kube/config') }}"
      config_context: "{{ context }}"
      secret_suffix: "{{ cluster.name }}-platform"
  teams:
    root: terraform/teams
    needs: [platform]
    vars:
      kubeconfig: "{{ env.KUBECONFIG | default('~/.kube/config') }}"
      context: "{{ context }}"
      teams: "{{ teams }}"
    backend:
      config_path: "{{ env.KUBECONFIG | default('~/.kube/config') }}"
      config_context: "{{ context }}"
      secret_suffix: "{{ cluster.name }}-teams"

waves:
  - {name: staging, when: cluster.env == 'staging', environment: staging}
  - {name: prod, when: cluster.env == 'prod', environment: prod, approval: true}

github:
  action: OWNER/fleetrun@COMMIT
