"""The methods: a file for each family, with its settings, its worker half and its learner half."""
