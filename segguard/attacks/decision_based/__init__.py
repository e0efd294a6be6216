"""Decision-based attacks: generators that query the model's prediction and never see logits or gradients."""
