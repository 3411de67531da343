# Atari from pixels; needs the atari extra. docs/performance.md has its learning curve.
env: ALE/Pong-v5
algorithm: a3c-ppo
# Half the usual side steps about three times as fast.
env_kwargs: {img_height: 44, img_width: 44}
network: {hidden: [256]}
learning_rate: 7e-4
epochs: 3
clip: 0.15
entropy_weight: 0.01
stop: {return: 18, steps: 2e7}
