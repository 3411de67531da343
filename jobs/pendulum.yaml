# A continuous task. One gradient a rollout is enough only with short rollouts and a critic that outpaces the actor.
env: Pendulum-v1
network: {activation: relu}
rollout_steps: 8
gamma: 0.95
gae_lambda: 0.7
learning_rate: 1e-3
critic_learning_rate: 5e-3
momentum: 0.9
schedule: linear
stop: {return: -200, steps: 1e6}
