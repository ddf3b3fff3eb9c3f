cluster:
  role: workload
kubernetes:
  version: "1.34" # of the control plane. Raise this first,
  node_version: "1.34" # and this in a second pull request.
  sku_tier: Free
  pod_cidr: 100.64.0.0/16
  service_cidr: 100.127.0.0/16
node_pools:
  system: {vm_size: Standard_D4s_v5, min_count: 3, max_count: 6, zones: [1, 2, 3]}
  apps: {vm_size: Standard_D8s_v5, min_count: 3, max_count: 12, zones: [1, 2, 3]}
platform:
  prometheus:
    enabled: false
  external_dns:
    chart_version: 1.19.0
  external_secrets:
    chart_version: 1.0.0
