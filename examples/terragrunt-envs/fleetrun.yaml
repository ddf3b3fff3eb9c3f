version: 1
tool: terragrunt

# Every command and hook gets its secrets from here. For 1Password: [op, run, --env-file=secrets.env, --]
wrapper: [sh, scripts/with-secrets, secrets.env]
external_vars: [hypervisor_token]

stacks:
  # These reach machines on the private network.
  - path: deployment/{env}/cluster
    exclude: [deployment/dev]
    watch: [ansible/**]
    hooks:
      after_apply: sh scripts/configure-nodes
    setup:
      - run: sh scripts/join-network
        env:
          TAILSCALE_AUTH_KEY: ${{ secrets.TAILSCALE_AUTH_KEY }}

  - path: deployment/{env}/{name}
    exclude: [deployment/dev]
    after: ["deployment/{env}/cluster"]

# The backend has no locking, so it matters that only one run applies a wave at a time.
waves:
  - name: staging
    when: stack.env == 'staging'
    environment: staging
    secrets:
      plan: {OP_SERVICE_ACCOUNT_TOKEN: OP_STAGING_READ}
      apply: {OP_SERVICE_ACCOUNT_TOKEN: OP_STAGING}
  - name: prod
    when: stack.env == 'prod'
    environment: prod
    approval: true
    secrets:
      plan: {OP_SERVICE_ACCOUNT_TOKEN: OP_PROD_READ}
      apply: {OP_SERVICE_ACCOUNT_TOKEN: OP_PROD}

github:
  # The host action, as the runner has op, tailscale and Ansible.
  action: OWNER/fleetrun/host@COMMIT
  runs_on: [self-hosted, linux]
