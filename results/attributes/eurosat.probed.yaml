# Model-labelled: a multimodal model listed the attributes from six training images per class, and the probe weighted them.
format: 1
classes:
  '0':
    name: Annual Crop Land
    scr: 0.3414
    spurious:
      a pink haze: 1.0
    core:
      rectangular fields: 0.7301
      plowed soil: 0.6559
      striped plots: 0.5347
      straight field boundaries: 0.0082
    non_core:
      a dirt track: -0.1807
      a canal: -0.3128
  '1':
    name: Forest
    scr: 0.4164
    spurious:
      a blue haze: 1.0
    core:
      dark green texture: 0.4587
      uniform tree cover: 0.446
      a dense tree canopy: 0.3592
    non_core:
      a narrow trail: 0.1377
      shadows: -0.5144
  '2':
    name: Herbaceous Vegetation Land
    scr: 0.7508
    spurious:
      mountain ridges: 1.0
      shadows: 0.7155
      bare rock: 0.6113
      a dirt track: 0.3856
    core:
      grassy slopes: 0.528
      patchy scrub: 0.3725
      brown and green ground: -0.162
    non_core:
  '3':
    name: Highway or Road
    scr: 0.0
    spurious:
    core:
      an interchange: 1.0
      parallel lanes: 0.8306
      a long paved strip: 0.8101
    non_core:
      farm fields: 0.3954
      houses: 0.052
      a desert: -0.1581
      trees: -0.3593
  '4':
    name: Industrial Buildings
    scr: 0.1812
    spurious:
      a parking lot: 0.5479
    core:
      large white roofs: 1.0
      warehouses: 0.8691
      dense rectangular blocks: 0.3814
    non_core:
      streets: 0.2245
      a lawn: -0.0605
      trees: -0.436
