{
  "format": 1,
  "recipes": [
    "recipes/8da836989e15d1fc.json"
  ]
}