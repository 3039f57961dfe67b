"""The batched environment protocol, the built-in problems and the Gymnasium adapter."""
