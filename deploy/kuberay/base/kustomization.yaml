resources: [paceline.yaml]
