# Run once for each environment, by a person who owns its subscription and the management one. See the README.

terraform {
  required_version = ">= 1.11"

  required_providers {
    azurerm = {
      source  = "hashicorp/azurerm"
      version = "~> 4.74"
    }
  }
}

variable "env" {
  description = "A key of `envs` in clusters/_fleet.yaml. Start with mgmt, which also makes what is shared."
  type        = string
}

variable "repository" {
  description = "As the subject of its ID tokens has it: OWNER/NAME, or OWNER@ID/NAME@ID."
  type        = string
}

variable "issuer" {
  description = "Of the ID tokens. `fleetrun doctor` prints it, which matters on GHE.com and Enterprise Server."
  type        = string
  default     = "https://token.actions.githubusercontent.com"
}

locals {
  config    = yamldecode(file("${path.module}/../../clusters/_fleet.yaml"))
  fleet     = local.config.fleet
  is_mgmt   = var.env == "mgmt"
  own_id    = "/subscriptions/${local.config.envs[var.env].subscription_id}"
  mgmt_id   = "/subscriptions/${local.config.envs.mgmt.subscription_id}"
  shared_id = "${local.mgmt_id}/resourceGroups/rg-${local.fleet.name}-shared"
  account   = "st${local.fleet.name}tfstate"
}

provider "azurerm" {
  features {}

  subscription_id     = local.config.envs[var.env].subscription_id
  storage_use_azuread = true

  # The stages register none, and these are not among the provider's own.
  resource_providers_to_register = ["Microsoft.Monitor", "Microsoft.AlertsManagement"]
}

resource "azurerm_resource_group" "this" {
  for_each = merge(
    { pipeline = "rg-${local.fleet.name}-pipeline-${var.env}", dns = replace(local.config.dns.resource_group_pattern, "{env}", var.env) },
    local.is_mgmt ? { shared = "rg-${local.fleet.name}-shared" } : {},
  )

  name     = each.value
  location = local.fleet.location
}

resource "azurerm_storage_account" "state" {
  count = local.is_mgmt ? 1 : 0

  name                            = local.account
  resource_group_name             = azurerm_resource_group.this["pipeline"].name
  location                        = local.fleet.location
  account_tier                    = "Standard"
  account_replication_type        = "GZRS"
  shared_access_key_enabled       = false
  allow_nested_items_to_be_public = false

  blob_properties {
    versioning_enabled = true
  }
}

resource "azurerm_storage_container" "state" {
  for_each = toset(local.is_mgmt ? ["fleet", "mgmt"] : [var.env])

  name               = each.key
  storage_account_id = "${local.mgmt_id}/resourceGroups/rg-${local.fleet.name}-pipeline-mgmt/providers/Microsoft.Storage/storageAccounts/${local.account}"

  depends_on = [azurerm_storage_account.state]
}

output "repository_variables" {
  value = {
    AZURE_TENANT_ID       = local.fleet.tenant_id
    AZURE_SUBSCRIPTION_ID = local.config.envs.mgmt.subscription_id
    STATE_ACCOUNT         = local.account
  }
}
