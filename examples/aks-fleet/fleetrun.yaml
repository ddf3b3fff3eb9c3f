version: 1
preset: aks-fleet
tool: tofu

# Each GitHub Environment has its own AZURE_CLIENT_ID, and the repository has AZURE_TENANT_ID.
credentials:
  azure:
    subscription_id: "{{ cluster.subscription_id }}"

stages:
  fleet:
    root: terraform/stages/0-fleet
    scope: fleet
    backend:
      storage_account_name: "{{ vars.STATE_ACCOUNT }}"
      container_name: fleet
      key: stage0.tfstate

  cluster:
    root: terraform/stages/1-cluster
    needs:
      - fleet
      - {stage: cluster, of: "cluster.role == 'management'", as: mgmt}
    vars:
      doc: "{{ doc }}"
      env_vnet_id: "{{ vars[cluster.env ~ '_' ~ cluster.region ~ '_VNET_ID'] }}"
      mgmt_vnet_id: "{{ vars['mgmt_' ~ (derived.networking.peer_mgmt_region or cluster.region) ~ '_VNET_ID'] }}"
      mgmt_kargo_principal_id: "{{ needs.mgmt.kargo_principal_id if needs.mgmt else none }}"
    backend:
      storage_account_name: "{{ vars.STATE_ACCOUNT }}"
      container_name: "{{ cluster.env }}"
      key: "{{ cluster.region }}/{{ cluster.name }}/stage1.tfstate"
    publish:
      - {name: MGMT_CLUSTER_KV_ID, output: cluster_keyvault_id, when: "cluster.role == 'management'"}
      - {name: MGMT_AKS_OIDC_ISSUER_URL, output: aks_oidc_issuer_url, when: "cluster.role == 'management'"}
    tokens: {aks_access_token: aks}
    verify: sh scripts/verify-cluster

  kubernetes:
    root: terraform/stages/2-kubernetes
    needs: [cluster]
    vars:
      doc: "{{ doc }}"
    tokens: {aks_access_token: aks}
    backend:
      storage_account_name: "{{ vars.STATE_ACCOUNT }}"
      container_name: "{{ cluster.env }}"
      key: "{{ cluster.region }}/{{ cluster.name }}/stage2.tfstate"

waves:
  - name: fleet
    stages: [fleet]
    environment: fleet-stage0
    plan_environment: fleet-stage0-plan
    credentials:
      azure:
        subscription_id: "{{ vars.AZURE_SUBSCRIPTION_ID }}"
  - name: mgmt
    when: cluster.env == 'mgmt'
    environment: fleet-mgmt
    plan_environment: fleet-mgmt-plan
  - name: nonprod
    when: cluster.env == 'nonprod'
    environment: fleet-nonprod
    plan_environment: fleet-nonprod-plan
  - name: prod
    when: cluster.env == 'prod'
    environment: fleet-prod
    plan_environment: fleet-prod-plan
    approval: true
    batches: [1, 25%, 100%]
    soak: 10m
    per_region: 2

# The preset has kubernetes.version.
stepwise: [kubernetes.node_version]
rules:
  - assert: (kubernetes.version | split('.'))[1] | int - (kubernetes.node_version | split('.'))[1] | int in [0, 1]
    message: the nodes must run the control plane's minor version, or the one before; raise kubernetes.version first
  - assert: node_pools.system.min_count % (node_pools.system.zones | length) == 0
    message: the system pool's min_count must divide evenly over its zones
protect: [azurerm_kubernetes_cluster, azurerm_key_vault, azurerm_container_registry]
policies: [policy]

status:
  columns: [kubernetes.version]

github:
  # The clusters are private, so the runners are in the management network. They need tofu, conftest, curl and jq.
  action: OWNER/fleetrun/host@COMMIT
  runs_on: [self-hosted, linux]
  drift: "17 5 * * 1-5"
  commands: true
  app:
    id: 1 # your app's
    environment: fleet-ledger
