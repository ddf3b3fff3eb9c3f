# These hold for every cluster's doc. The provider checks the form of an id even when it is mocked.
mock_provider "azurerm" {
  mock_resource "azurerm_subnet" {
    defaults = { id = "/subscriptions/00000000-0000-0000-0000-000000000000/resourceGroups/rg/providers/Microsoft.Network/virtualNetworks/vnet/subnets/one" }
  }
  mock_resource "azurerm_route_table" {
    defaults = { id = "/subscriptions/00000000-0000-0000-0000-000000000000/resourceGroups/rg/providers/Microsoft.Network/routeTables/one" }
  }
  mock_resource "azurerm_private_dns_zone" {
    defaults = { id = "/subscriptions/00000000-0000-0000-0000-000000000000/resourceGroups/rg/providers/Microsoft.Network/privateDnsZones/one.example" }
  }
  mock_resource "azurerm_key_vault" {
    defaults = { id = "/subscriptions/00000000-0000-0000-0000-000000000000/resourceGroups/rg/providers/Microsoft.KeyVault/vaults/one" }
  }
  mock_resource "azurerm_monitor_workspace" {
    defaults = { id = "/subscriptions/00000000-0000-0000-0000-000000000000/resourceGroups/rg/providers/Microsoft.Monitor/accounts/one" }
  }
  mock_resource "azurerm_monitor_data_collection_rule" {
    defaults = { id = "/subscriptions/00000000-0000-0000-0000-000000000000/resourceGroups/rg/providers/Microsoft.Insights/dataCollectionRules/one" }
  }
  mock_resource "azurerm_user_assigned_identity" {
    defaults = { id = "/subscriptions/00000000-0000-0000-0000-000000000000/resourceGroups/rg/providers/Microsoft.ManagedIdentity/userAssignedIdentities/one" }
  }
  mock_resource "azurerm_kubernetes_cluster" {
    defaults = { id = "/subscriptions/00000000-0000-0000-0000-000000000000/resourceGroups/rg/providers/Microsoft.ContainerService/managedClusters/one" }
  }
}

variables {
  acr_id       = "/subscriptions/00000000-0000-0000-0000-000000000000/resourceGroups/rg/providers/Microsoft.ContainerRegistry/registries/one"
  env_vnet_id  = "/subscriptions/00000000-0000-0000-0000-000000000000/resourceGroups/rg/providers/Microsoft.Network/virtualNetworks/env"
  mgmt_vnet_id = "/subscriptions/00000000-0000-0000-0000-000000000000/resourceGroups/rg/providers/Microsoft.Network/virtualNetworks/${var.doc.cluster.env == "mgmt" ? "env" : "mgmt"}"
}

run "the_cluster_follows_its_doc" {
  command = plan

  assert {
    condition     = azurerm_kubernetes_cluster.this.private_cluster_enabled && azurerm_kubernetes_cluster.this.local_account_disabled
    error_message = "The cluster must be private, and take Entra sign-ins only."
  }

  assert {
    condition = alltrue([
      for pool in concat(azurerm_kubernetes_cluster.this.default_node_pool, values(azurerm_kubernetes_cluster_node_pool.this)) :
      pool.orchestrator_version == var.doc.kubernetes.node_version
    ])
    error_message = "Every pool follows node_version, so that the control plane can be upgraded first."
  }

  assert {
    condition     = endswith(azurerm_subnet.api.address_prefixes[0], "/28") && endswith(azurerm_subnet.nodes.address_prefixes[0], "/25")
    error_message = "The API server needs a /28, and the nodes a /25."
  }

  assert {
    condition     = length(azurerm_route_table.egress) == (var.doc.derived.networking.egress_next_hop_ip == null ? 0 : 1)
    error_message = "There is a default route exactly where there is a next hop."
  }

  assert {
    condition     = length(azurerm_private_dns_zone_virtual_network_link.cluster) == (var.doc.cluster.env == "mgmt" ? 1 : 2)
    error_message = "Each network takes one link."
  }

  assert {
    condition     = length(azurerm_monitor_alert_prometheus_rule_group.this) == (var.doc.platform.prometheus.enabled ? 2 : 0)
    error_message = "The rule groups follow the switch."
  }

  assert {
    condition     = contains(keys(azurerm_federated_identity_credential.workload), "kargo") == (var.doc.cluster.role == "management")
    error_message = "Only the management cluster runs Kargo."
  }
}
