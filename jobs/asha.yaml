# A random search in which only the best third go on at each of two checks. Run with: rl-cluster tune
env: CartPole-v1
algorithm: a3c
workers: 0
stop: {steps: 4.5e4}
tune:
  space:
    learning_rate: {loguniform: [1e-5, 1e-1]}
    gamma: {uniform: [0.8, 0.999]}
    gae_lambda: {uniform: [0.5, 1]}
    entropy_weight: {loguniform: [1e-4, 1]}
  samples: 32
  seeds: 3
  scheduler: asha
