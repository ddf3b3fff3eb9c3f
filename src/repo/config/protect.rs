//! The resource types that are deleted or replaced only with consent.

use globset::GlobMatcher;

/// The types that hold data or keys that no apply can bring back: the clusters, databases, vaults, keys, registries,
/// buckets and disks of the three clouds.
const ALWAYS: &[&str] = &[
    "aws_backup_vault",
    "aws_db_instance",
    "aws_docdb_cluster",
    "aws_docdbelastic_cluster",
    "aws_dynamodb_global_table",
    "aws_dynamodb_table",
    "aws_ebs_volume",
    "aws_ecr_repository",
    "aws_ecrpublic_repository",
    "aws_ecs_cluster",
    "aws_efs_file_system",
    "aws_eks_cluster",
    "aws_elasticache_cluster",
    "aws_elasticache_replication_group",
    "aws_elasticache_serverless_cache",
    "aws_elasticsearch_domain",
    "aws_fsx_lustre_file_system",
    "aws_fsx_ontap_file_system",
    "aws_fsx_openzfs_file_system",
    "aws_fsx_windows_file_system",
    "aws_glacier_vault",
    "aws_keyspaces_table",
    "aws_kms_external_key",
    "aws_kms_key",
    "aws_kms_replica_key",
    "aws_memorydb_cluster",
    "aws_msk_cluster",
    "aws_neptune_cluster",
    "aws_opensearch_domain",
    "aws_rds_cluster",
    "aws_rds_global_cluster",
    "aws_redshift_cluster",
    "aws_redshiftserverless_namespace",
    "aws_s3_bucket",
    "aws_s3_directory_bucket",
    "aws_secretsmanager_secret",
    "azurerm_container_registry",
    "azurerm_cosmosdb_account",
    "azurerm_cosmosdb_mongo_database",
    "azurerm_cosmosdb_postgresql_cluster",
    "azurerm_cosmosdb_sql_container",
    "azurerm_cosmosdb_sql_database",
    "azurerm_data_protection_backup_vault",
    "azurerm_disk_encryption_set",
    "azurerm_key_vault",
    "azurerm_key_vault_key",
    "azurerm_key_vault_managed_hardware_security_module",
    "azurerm_key_vault_managed_hardware_security_module_key",
    "azurerm_kubernetes_cluster",
    "azurerm_kusto_cluster",
    "azurerm_managed_disk",
    "azurerm_mariadb_database",
    "azurerm_mariadb_server",
    "azurerm_mssql_database",
    "azurerm_mssql_managed_database",
    "azurerm_mssql_managed_instance",
    "azurerm_mssql_server",
    "azurerm_mysql_database",
    "azurerm_mysql_flexible_database",
    "azurerm_mysql_flexible_server",
    "azurerm_mysql_server",
    "azurerm_netapp_volume",
    "azurerm_postgresql_database",
    "azurerm_postgresql_flexible_server",
    "azurerm_postgresql_flexible_server_database",
    "azurerm_postgresql_server",
    "azurerm_recovery_services_vault",
    "azurerm_redhat_openshift_cluster",
    "azurerm_redis_cache",
    "azurerm_sql_database",
    "azurerm_sql_server",
    "azurerm_storage_account",
    "azurerm_storage_container",
    "azurerm_storage_data_lake_gen2_filesystem",
    "azurerm_storage_share",
    "google_alloydb_cluster",
    "google_artifact_registry_repository",
    "google_backup_dr_backup_vault",
    "google_bigquery_dataset",
    "google_bigquery_table",
    "google_bigtable_instance",
    "google_bigtable_table",
    "google_compute_disk",
    "google_compute_region_disk",
    "google_container_cluster",
    "google_container_registry",
    "google_filestore_instance",
    "google_firestore_database",
    "google_kms_crypto_key",
    "google_kms_crypto_key_version",
    "google_kms_key_ring",
    "google_redis_cluster",
    "google_redis_instance",
    "google_secret_manager_secret",
    "google_spanner_database",
    "google_spanner_instance",
    "google_sql_database",
    "google_sql_database_instance",
    "google_storage_bucket",
];

pub fn is_built_in(resource_type: &str) -> bool {
    ALWAYS.contains(&resource_type)
}

pub struct Protect {
    /// The entries of `protect`, in their order.
    pub globs: Vec<GlobMatcher>,
}

impl Protect {
    pub fn covers(&self, resource_type: &str) -> bool {
        is_built_in(resource_type) || self.globs.iter().any(|glob| glob.is_match(resource_type))
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::fleet;

    #[test]
    fn entries_add_to_the_built_in_types() {
        let fleet = fleet(&[(
            "fleetrun.yaml",
            "version: 1\nstacks: [{path: '*'}]\nprotect: ['aws_route53_*']",
        )]);
        let types = [
            "aws_eks_cluster",
            "google_storage_bucket",
            "aws_route53_zone",
            "aws_s3_bucket_policy",
        ];
        assert_eq!(
            types.map(|kind| fleet.config.protect.covers(kind)),
            [true, true, true, false]
        );
    }
}
