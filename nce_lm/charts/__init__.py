"""A run's metrics as pictures, and for TensorBoard. Each needs an extra."""
