terraform {
  backend "kubernetes" {}

  required_providers {
    helm       = { source = "hashicorp/helm", version = "~> 3.1" }
    kubernetes = { source = "hashicorp/kubernetes", version = "~> 3.0" }
  }
}

variable "kubeconfig" {
  type = string
}

variable "context" {
  type = string
}

variable "greeter" {
  description = "The values of the chart."
  type        = object({ greeting = string, language = string })
}

provider "kubernetes" {
  config_path    = var.kubeconfig
  config_context = var.context
}

provider "helm" {
  kubernetes = { config_path = var.kubeconfig, config_context = var.context }
}

resource "helm_release" "greeter" {
  name             = "greeter"
  namespace        = "platform"
  create_namespace = true
  chart            = "${path.module}/../../charts/greeter"
  values           = [yamlencode(var.greeter)]
}

resource "kubernetes_manifest" "team_definition" {
  manifest = {
    apiVersion = "apiextensions.k8s.io/v1"
    kind       = "CustomResourceDefinition"
    metadata   = { name = "teams.platform.example.com" }
    spec = {
      group = "platform.example.com"
      scope = "Cluster"
      names = { kind = "Team", plural = "teams" }
      versions = [{
        name    = "v1"
        served  = true
        storage = true
        schema = {
          openAPIV3Schema = {
            type       = "object"
            properties = { spec = { type = "object", properties = { tier = { type = "string" } } } }
          }
        }
      }]
    }
  }
}
