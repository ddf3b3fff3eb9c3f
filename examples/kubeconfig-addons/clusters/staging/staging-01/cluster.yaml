context: staging
