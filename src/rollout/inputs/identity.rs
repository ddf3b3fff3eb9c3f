//! Whom a unit signs in to a cloud as.

use crate::{
    model::{outcome::Diagnostic, value::Value},
    repo::config::{
        setting::{RenderFailure, Setting},
        template::{Scope, TemplateEnv},
    },
};

/// Which of a wave's two identities a job has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Plan,
    Apply,
}

pub struct Identity {
    pub azure: AzureIdentity,
    pub aws_role: Option<String>,
    pub gcp: Option<GcpIdentity>,
}

pub struct AzureIdentity {
    pub client_id: Option<String>,
    pub tenant_id: Option<String>,
    pub subscription_id: Option<String>,
    pub cloud: Cloud,
}

pub struct GcpIdentity {
    pub provider: String,
    pub service_account: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cloud {
    Public,
    UsGovernment,
    China,
}

impl GcpIdentity {
    pub fn audience(&self) -> String {
        format!("https://iam.googleapis.com/{}", self.provider)
    }
}

impl Phase {
    pub fn name(self) -> &'static str {
        match self {
            Self::Plan => "plan",
            Self::Apply => "apply",
        }
    }
}

impl Cloud {
    /// As `ARM_ENVIRONMENT` has it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Public => "public",
            Self::UsGovernment => "usgovernment",
            Self::China => "china",
        }
    }

    pub fn audience(self) -> &'static str {
        match self {
            Self::Public => "api://AzureADTokenExchange",
            Self::UsGovernment => "api://AzureADTokenExchangeUSGov",
            Self::China => "api://AzureADTokenExchangeChina",
        }
    }

    pub fn vault_scope(self) -> &'static str {
        match self {
            Self::Public => "https://vault.azure.net/.default",
            Self::UsGovernment => "https://vault.usgovcloudapi.net/.default",
            Self::China => "https://vault.azure.cn/.default",
        }
    }
}

/// Without `is_federated` the user's own login serves, so the templates that name an identity are left
/// alone: they read GitHub variables that a laptop lacks.
pub fn identity(
    credentials: &Setting,
    scope: &Scope,
    phase: Phase,
    template_env: &TemplateEnv,
    is_federated: bool,
) -> Result<Identity, Diagnostic> {
    let scope = scope
        .clone()
        .within(template_env)
        .with("phase", Value::text(phase.name()));
    let written = |cloud: &str, key: &str| {
        let is_wanted = is_federated || ["subscription_id", "cloud"].contains(&key);
        let setting = credentials.get(cloud).and_then(|keys| keys.get(key));
        let value = match setting {
            Some(setting) if is_wanted => setting.render(&scope).map_err(RenderFailure::problem)?,
            _ => None,
        };
        Ok::<_, Diagnostic>(value.filter(Value::is_true).map(|value| value.to_name()))
    };
    let given = |name: &str| {
        template_env
            .env(name)
            .filter(|value| !value.is_empty())
            .map(str::to_owned)
    };
    let is_configured = credentials.get("azure").is_some();
    let azure_id = |key: &str| {
        let arm_name = format!("ARM_{}", key.to_uppercase());
        let azure_name = format!("AZURE_{}", key.to_uppercase());
        let variable = if is_configured {
            template_env.variable(&azure_name).map(str::to_owned)
        } else {
            None
        };
        Ok::<_, Diagnostic>(
            written("azure", key)?
                .or(given(&arm_name))
                .or(given(&azure_name))
                .or(variable),
        )
    };
    let known = |name: &str| {
        [Cloud::Public, Cloud::UsGovernment, Cloud::China]
            .into_iter()
            .find(|cloud| cloud.name() == name.to_lowercase())
    };
    let cloud = match written("azure", "cloud")? {
        Some(name) => known(&name).ok_or_else(|| {
            Diagnostic::new(
                format!("`{name}` is no Azure cloud"),
                "fix: use public, usgovernment or china",
            )
        })?,
        None => given("ARM_ENVIRONMENT")
            .and_then(|name| known(&name))
            .unwrap_or(Cloud::Public),
    };
    // OIDC outranks the identity that a runner has by itself, whose client id is no federated one.
    let uses_the_runners = !is_configured
        && ["ARM_USE_MSI", "ARM_USE_AKS_WORKLOAD_IDENTITY"]
            .iter()
            .any(|name| given(name).is_some_and(|value| value == "true"));
    let service_account = written("gcp", "service_account")?;
    Ok(Identity {
        azure: AzureIdentity {
            client_id: azure_id("client_id")?.filter(|_| !uses_the_runners),
            tenant_id: azure_id("tenant_id")?,
            subscription_id: azure_id("subscription_id")?,
            cloud,
        },
        aws_role: written("aws", "role_arn")?,
        gcp: written("gcp", "provider")?.map(|provider| GcpIdentity {
            provider,
            service_account,
        }),
    })
}
