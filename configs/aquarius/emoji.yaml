# Noto's colour emoji at 32 px, captioned with their Unicode names. Get the data with
#   apt-get install fonts-noto-color-emoji unicode-data
# or set data.path to your own NotoColorEmoji.ttf, with Unicode's emoji-test.txt beside it.
output_dir: runs/aquarius-emoji
data:
  path: /usr/share/fonts/truetype/noto/NotoColorEmoji.ttf
  image_size: 32
evaluation:
  prompts:
    - grinning face
    - red heart
    - "flag: Japan"
    - "thumbs up: dark skin tone"
    - "woman cook: light skin tone"
    - "man running: medium skin tone"
    - rocket
    - cat face
train:
  minutes: 30
  eval_every: 1000
