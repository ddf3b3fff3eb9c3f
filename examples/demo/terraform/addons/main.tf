terraform {
  backend "local" {}
}

variable "api_host" {
  type = string
}

variable "ingress" {
  type = object({ chart_version = string })
}

variable "registry_token" {
  description = "Stands for a secret that is in no commit. Set TF_VAR_registry_token to rotate it."
  type        = string
  default     = null
  sensitive   = true
}

resource "terraform_data" "ingress" {
  input = {
    host  = var.api_host
    chart = var.ingress.chart_version
    token = var.registry_token
  }
}
