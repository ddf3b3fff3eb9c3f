greeter:
  greeting: hello
  language: en
teams:
  payments: {tier: gold}
  search: {tier: silver}
