"""Networks, action distributions, the policy and the rollout loop."""
