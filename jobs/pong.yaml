# Atari from pixels; needs the atari extra. The learning settings are the usual ones for A2C on Atari.
# This job is known to run, but has not been trained to its target: expect hours on a few cores.
env: ALE/Pong-v5
learning_rate: 7e-4
entropy_weight: 0.01
rollout_steps: 5
stop: {return: 18, steps: 2e7}
