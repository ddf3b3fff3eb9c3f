context: prod
