from rl_cluster.cli.main import main

main()
