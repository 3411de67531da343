# Population-based training: the worst members take over from the best, with nearby settings. Run with: rl-cluster tune
env: Pendulum-v1
algorithm: a3c-ppo
workers: 0
stop: {steps: 1.5e5}
tune:
  space:
    learning_rate: {loguniform: [1e-4, 1e-2]}
    gamma: {uniform: [0.9, 0.999]}
  samples: 8
  seeds: 2
  scheduler: pbt
  check_steps: 3e4
