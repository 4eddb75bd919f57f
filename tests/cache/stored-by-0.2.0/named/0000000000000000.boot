{
  "format": 1,
  "recipes": [
    "recipes/08c6ab93e1cb8e29.json",
    "recipes/80e31b473093e626.json"
  ]
}