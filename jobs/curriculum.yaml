# A callback makes the task harder as the policy learns, and ends the run once the last level is mastered.
env: CartPole-v1
algorithm: a3c-ppo
wrappers: [curriculum.py:Shoved]
callbacks:
  - name: curriculum.py:Harder
    kwargs: {strengths: [0.2, 0.4, 0.6], good_enough: 400}
stop: {steps: 2000000}
