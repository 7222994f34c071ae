"""What any training loop needs: loading, the weights of a step, and results in order. It knows no trainer."""
