# The aks-fleet preset. It is ordinary config: copy it into fleetrun.yaml to make your own.
version: 1

clusters:
  path: clusters/{env}/{region}/{name}/cluster.yaml
  defaults: _defaults.yaml
  include:
    fleet: clusters/_fleet.yaml

  let:
    place: "{{ cluster.env }}-{{ cluster.region }}"
    is_mgmt: "{{ cluster.env == 'mgmt' }}"
    region: "{{ fleet.networking | dig('envs', cluster.env, 'regions', cluster.region) }}"
    mgmt_regions: "{{ (fleet.networking | dig('envs', 'mgmt', 'regions') or []) | sort(case_sensitive=true) }}"
    peer: >-
      {{ none if let.is_mgmt or not let.mgmt_regions
         else cluster.region if cluster.region in let.mgmt_regions
         else let.mgmt_regions[0] }}
    spaces: "{{ let.region | dig('address_space') }}"
    written_space: "{{ none if not let.spaces else let.spaces if let.spaces is string else let.spaces[0] }}"
    space: >-
      {{ let.written_space if let.written_space is none or let.written_space is cidr
         else refuse('fleet.networking.envs.' ~ cluster.env ~ '.regions.' ~ cluster.region ~ '.address_space',
                     let.written_space ~ ' is not a network address with its host bits clear',
                     'write the first address of the range, such as 10.1.0.0/20') }}
    bits: "{{ let.space | split('/') | last | int if let.space else none }}"
    # Two /24s hold the shared and API subnets. Each further /24 holds two node subnets.
    capacity: "{{ none if not let.space else [16, 2 * (2 ** (24 - let.bits) - 2)] | min if let.bits < 23 else 0 }}"
    written_slot: "{{ networking | dig('subnet_slot') }}"
    slot: >-
      {{ let.written_slot | int if let.written_slot | string is matching('^[0-9]{1,9}$')
         else refuse('networking.subnet_slot', 'must be a whole number, 0 or more',
                     'give the cluster a slot that no other cluster of its env and region has') }}
    fits: >-
      {{ false if not let.space
         else refuse('fleet.networking.envs.mgmt.regions.' ~ cluster.region ~ '.address_space',
                     let.space ~ ' has no room for the runner and fleet subnets', 'use a /20 or larger')
              if let.is_mgmt and let.bits > 20
         else true if let.slot < let.capacity
         else refuse('networking.subnet_slot',
                     let.slot ~ ' does not fit: ' ~ let.space ~ ' has room for ' ~ let.capacity ~ ' clusters',
                     'use a slot below ' ~ let.capacity ~ ', or a larger address space') }}

  derive:
    cluster.subscription_id: >-
      {{ cluster | dig('subscription_id') or fleet.envs | dig(cluster.env, 'subscription_id')
         or refuse('cluster.subscription_id', 'no subscription for this cluster',
                   'set it, or envs.' ~ cluster.env ~ '.subscription_id in the fleet file') }}
    derived:
      dns_zone_fqdn: "{{ cluster.name }}.{{ cluster.region }}.{{ cluster.env }}.{{ fleet.dns.fleet_root }}"
      cluster_domain: "{{ derived.dns_zone_fqdn }}"
      dns_zone_resource_group: >-
        {{ platform | dig('dns', 'resource_group')
           or (fleet.dns | dig('resource_group_pattern') or 'rg-dns-{env}') | replace('{env}', cluster.env) }}
      keyvault_name: "{{ ((platform | dig('keyvault', 'name') or 'kv-' ~ cluster.name) | string)[:24] }}"
      keyvault_resource_group: "{{ platform | dig('keyvault', 'resource_group') or cluster | dig('resource_group') }}"
      acr_login_server: "{{ fleet.acr | dig('name_override') or 'acr' ~ fleet.fleet.name ~ 'shared' }}.azurecr.io"
      networking:
        subnet_slot: "{{ let.slot }}"
        env_vnet_name: vnet-{{ fleet.fleet.name }}-{{ let.place }}
        env_net_resource_group: rg-net-{{ let.place }}
        snet_pe_env_name: snet-pe-env-{{ let.place }}
        snet_aks_api_name: snet-aks-api-{{ cluster.name }}
        snet_aks_nodes_name: snet-aks-nodes-{{ cluster.name }}
        node_asg_name: asg-nodes-{{ let.place }}
        nsg_pe_env_name: nsg-pe-env-{{ let.place }}
        route_table_name: rt-aks-{{ let.place }}
        egress_next_hop_ip: "{{ let.region | dig('egress_next_hop_ip') }}"
        hub_network_resource_id: "{{ let.region | dig('hub_network_resource_id') }}"

        peer_mgmt_region: "{{ let.peer }}"
        peer_mgmt_vnet_name: "{{ 'vnet-' ~ fleet.fleet.name ~ '-mgmt-' ~ let.peer if let.peer else none }}"
        peer_mgmt_net_resource_group: "{{ 'rg-net-mgmt-' ~ let.peer if let.peer else none }}"
        peering_spoke_to_mgmt_name: "{{ 'peer-' ~ let.place ~ '-to-mgmt-' ~ let.peer if let.peer else none }}"
        peering_mgmt_to_spoke_name: "{{ 'peer-mgmt-' ~ let.peer ~ '-to-' ~ let.place if let.peer else none }}"

        snet_pe_fleet_name: "{{ 'snet-pe-fleet-' ~ cluster.region if let.is_mgmt else none }}"
        snet_runners_name: "{{ 'snet-runners-' ~ cluster.region if let.is_mgmt else none }}"
        nsg_pe_fleet_name: "{{ 'nsg-pe-fleet-' ~ cluster.region if let.is_mgmt else none }}"
        nsg_runners_name: "{{ 'nsg-runners-' ~ cluster.region if let.is_mgmt else none }}"
        rt_fleet_name: "{{ 'rt-fleet-' ~ cluster.region if let.is_mgmt else none }}"

        cluster_slot_capacity: "{{ let.capacity if let.fits else omit }}"
        snet_pe_env_cidr: "{{ cidrsubnet(let.space, 26 - let.bits, 0) if let.fits else omit }}"
        snet_aks_api_cidr: "{{ cidrsubnet(let.space, 28 - let.bits, 16 + let.slot) if let.fits else omit }}"
        snet_aks_nodes_cidr: "{{ cidrsubnet(let.space, 25 - let.bits, 4 + let.slot) if let.fits else omit }}"
        snet_runners_cidr: >-
          {{ cidrsubnet(cidrsubnet(let.space, 1, 1), 22 - let.bits, 0) if let.fits and let.is_mgmt else omit }}
        snet_pe_fleet_cidr: >-
          {{ cidrsubnet(cidrsubnet(let.space, 1, 1), 25 - let.bits, 8) if let.fits and let.is_mgmt else omit }}

# The derived slot is a number, so "08" and 8 are one slot.
immutable:
  - derived.networking.subnet_slot

# AKS upgrades a control plane by one minor version at a time, and never downgrades it.
stepwise:
  - kubernetes.version

rules:
  - unique: derived.networking.subnet_slot
    per: [cluster.env, cluster.region]
    message: two clusters with one subnet_slot would get the same subnets
  - assert: kubernetes.version is string
    when: kubernetes is mapping and kubernetes.version is defined
    message: kubernetes.version must be quoted, as an unquoted 1.30 becomes 1.3
