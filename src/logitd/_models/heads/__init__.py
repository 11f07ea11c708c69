"""What a checkpoint declares beyond predicting tokens: classes, decisions, ranks and embeddings."""
