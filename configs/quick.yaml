train: {epochs: 1}
