resource "azurerm_resource_group" "cluster" {
  name     = var.doc.cluster.resource_group
  location = local.location
  tags     = local.tags
}

resource "azurerm_kubernetes_cluster" "this" {
  name                = local.name
  resource_group_name = azurerm_resource_group.cluster.name
  location            = local.location
  dns_prefix          = local.name
  kubernetes_version  = var.doc.kubernetes.version
  sku_tier            = var.doc.kubernetes.sku_tier
  tags                = local.tags

  # The public name resolves to the private address, so that every peered network finds it.
  private_cluster_enabled             = true
  private_cluster_public_fqdn_enabled = true
  private_dns_zone_id                 = "None"

  local_account_disabled    = true
  oidc_issuer_enabled       = true
  workload_identity_enabled = true

  api_server_access_profile {
    virtual_network_integration_enabled = true
    subnet_id                           = azurerm_subnet.api.id
  }

  azure_active_directory_role_based_access_control {
    azure_rbac_enabled     = true
    tenant_id              = var.doc.fleet.fleet.tenant_id
    admin_group_object_ids = [var.doc.fleet.envs[var.doc.cluster.env].admin_group_id]
  }

  identity {
    type         = "UserAssigned"
    identity_ids = [azurerm_user_assigned_identity.control_plane.id]
  }

  kubelet_identity {
    user_assigned_identity_id = azurerm_user_assigned_identity.kubelet.id
    client_id                 = azurerm_user_assigned_identity.kubelet.client_id
    object_id                 = azurerm_user_assigned_identity.kubelet.principal_id
  }

  network_profile {
    network_plugin      = "azure"
    network_plugin_mode = "overlay"
    network_data_plane  = "cilium"
    network_policy      = "cilium"
    outbound_type       = local.has_egress ? "userDefinedRouting" : "loadBalancer"
    pod_cidr            = var.doc.kubernetes.pod_cidr
    service_cidr        = var.doc.kubernetes.service_cidr
    dns_service_ip      = cidrhost(var.doc.kubernetes.service_cidr, 10)
  }

  default_node_pool {
    name                         = "system"
    temporary_name_for_rotation  = "systemnext"
    vm_size                      = var.doc.node_pools.system.vm_size
    zones                        = var.doc.node_pools.system.zones
    auto_scaling_enabled         = true
    min_count                    = var.doc.node_pools.system.min_count
    max_count                    = var.doc.node_pools.system.max_count
    orchestrator_version         = var.doc.kubernetes.node_version
    only_critical_addons_enabled = true
    vnet_subnet_id               = azurerm_subnet.nodes.id

    upgrade_settings {
      max_surge = "33%"
    }
  }

  dynamic "monitor_metrics" {
    for_each = local.prometheus
    content {}
  }

  depends_on = [
    azurerm_role_assignment.control_plane,
    azurerm_role_assignment.kubelet_operator,
    azurerm_subnet_route_table_association.nodes,
  ]
}

resource "azurerm_kubernetes_cluster_node_pool" "this" {
  # A cluster drops an inherited pool by setting it to null.
  for_each = { for name, pool in var.doc.node_pools : name => pool if name != "system" && pool != null }

  name                        = each.key
  temporary_name_for_rotation = "${substr(each.key, 0, 8)}next"
  kubernetes_cluster_id       = azurerm_kubernetes_cluster.this.id
  vm_size                     = each.value.vm_size
  zones                       = each.value.zones
  auto_scaling_enabled        = true
  min_count                   = each.value.min_count
  max_count                   = each.value.max_count
  orchestrator_version        = var.doc.kubernetes.node_version
  vnet_subnet_id              = azurerm_subnet.nodes.id
  tags                        = local.tags

  upgrade_settings {
    max_surge = "33%"
  }
}

resource "azurerm_key_vault" "cluster" {
  name                       = var.doc.derived.keyvault_name
  resource_group_name        = var.doc.derived.keyvault_resource_group
  location                   = local.location
  tenant_id                  = var.doc.fleet.fleet.tenant_id
  sku_name                   = "standard"
  rbac_authorization_enabled = true
  purge_protection_enabled   = true
  tags                       = local.tags

  depends_on = [azurerm_resource_group.cluster]
}
