"""The `.feat` language: text in, syntax tree and diagnostics out."""
