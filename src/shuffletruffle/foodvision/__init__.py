"""The parts of the FoodVision pipeline that docs/vit.ipynb imports. The rest is in foodvision/stages/."""
