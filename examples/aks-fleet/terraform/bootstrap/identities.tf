locals {
  # By GitHub Environment. The fleet stage lives in the management subscription.
  waves = merge(
    { "fleet-${var.env}" = { container = var.env, scope = local.own_id, has_clusters = true } },
    local.is_mgmt ? { fleet-stage0 = { container = "fleet", scope = local.shared_id, has_clusters = false } } : {},
  )
  identities = merge(
    { for name, wave in local.waves : name => merge(wave, { applies = true }) },
    { for name, wave in local.waves : "${name}-plan" => merge(wave, { applies = false }) },
  )

  grants = merge([
    for name, identity in local.identities : {
      for grant in [
        { on = "state", role = identity.applies ? "Storage Blob Data Contributor" : "Storage Blob Data Reader", scope = azurerm_storage_container.state[identity.container].id, when = true },
        { on = "own", role = identity.applies ? "Contributor" : "Reader", scope = identity.scope, when = true },
        { on = "own", role = "Role Based Access Control Administrator", scope = identity.scope, when = identity.applies && identity.has_clusters },
        { on = "own", role = "Azure Kubernetes Service Cluster User Role", scope = identity.scope, when = identity.has_clusters },
        { on = "own", role = "Azure Kubernetes Service RBAC Cluster Admin", scope = identity.scope, when = identity.applies && identity.has_clusters },
        # For pulling from the registry, and for linking zones to the management network.
        { on = "shared", role = identity.applies ? "Role Based Access Control Administrator" : "Reader", scope = local.shared_id, when = !local.is_mgmt },
        { on = "mgmt", role = "Network Contributor", scope = var.mgmt_vnet_id, when = identity.applies && !local.is_mgmt },
      ] : "${name}: ${grant.role} on ${grant.on}" => merge(grant, { identity = name }) if grant.when
    }
  ]...)

  only_registry_pull = join(" AND ", [
    for action, source in { write = "Request", delete = "Resource" } :
    "((!(ActionMatches{'Microsoft.Authorization/roleAssignments/${action}'})) OR (@${source}[Microsoft.Authorization/roleAssignments:RoleDefinitionId] ForAnyOfAnyValues:GuidEquals {7f951dda-4ed3-4680-a7ca-43fe172d538d}))"
  ])
}

variable "mgmt_vnet_id" {
  description = "The management network."
  type        = string
}

resource "azurerm_role_definition" "release_reader" {
  name  = "Kubernetes Release Reader (${local.fleet.name} ${var.env})"
  scope = local.own_id

  permissions {
    data_actions = ["Microsoft.ContainerService/managedClusters/*/read"]
  }
}

resource "azurerm_user_assigned_identity" "pipeline" {
  for_each = local.identities

  name                = "id-${each.key}"
  resource_group_name = azurerm_resource_group.this["pipeline"].name
  location            = local.fleet.location
}

resource "azurerm_federated_identity_credential" "pipeline" {
  for_each = local.identities

  name                      = "github"
  user_assigned_identity_id = azurerm_user_assigned_identity.pipeline[each.key].id
  issuer                    = var.issuer
  subject                   = "repo:${var.repository}:environment:${each.key}"
  audience                  = ["api://AzureADTokenExchange"]
}

resource "azurerm_role_assignment" "pipeline" {
  for_each = local.grants

  scope                = each.value.scope
  role_definition_name = each.value.role
  principal_id         = azurerm_user_assigned_identity.pipeline[each.value.identity].principal_id
  principal_type       = "ServicePrincipal"

  # Otherwise nonprod could make itself the owner of the registry that prod pulls from.
  condition         = endswith(each.key, "Administrator on shared") ? local.only_registry_pull : null
  condition_version = endswith(each.key, "Administrator on shared") ? "2.0" : null

  depends_on = [azurerm_resource_group.this]
}

# Helm keeps its releases in secrets, which the built-in reader may not see. So a plan can read every secret.
resource "azurerm_role_assignment" "release_reader" {
  scope              = local.own_id
  role_definition_id = azurerm_role_definition.release_reader.role_definition_resource_id
  principal_id       = azurerm_user_assigned_identity.pipeline["fleet-${var.env}-plan"].principal_id
  principal_type     = "ServicePrincipal"
}

output "client_ids" {
  description = "By GitHub Environment."
  value       = { for name, identity in azurerm_user_assigned_identity.pipeline : name => identity.client_id }
}
