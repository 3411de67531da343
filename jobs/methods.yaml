# The methods, each on its own defaults, by seconds to solve CartPole. Run with: rl-cluster tune
env: CartPole-v1
workers: 1
stop: {return: 475, seconds: 120}
tune:
  space:
    algorithm: [a3c, a2c, ppo, a3c-ppo, trpo, vpg, reinforce, rllib-ppo]
  seeds: 3
  rank_by: seconds
