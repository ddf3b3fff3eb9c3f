terraform {
  backend "kubernetes" {}

  required_providers {
    kubernetes = { source = "hashicorp/kubernetes", version = "~> 3.0" }
  }
}

variable "kubeconfig" {
  type = string
}

variable "context" {
  type = string
}

variable "teams" {
  type = map(object({ tier = string }))
}

provider "kubernetes" {
  config_path    = var.kubeconfig
  config_context = var.context
}

# This can be planned only once the cluster knows the kind, which is why it has a stage of its own.
resource "kubernetes_manifest" "team" {
  for_each = var.teams
  manifest = {
    apiVersion = "platform.example.com/v1"
    kind       = "Team"
    metadata   = { name = each.key }
    spec       = { tier = each.value.tier }
  }
}
