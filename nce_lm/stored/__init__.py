"""What is kept on disk: run folders, exported models, and their older formats."""
