# The paper's system. Its values are the defaults in config/settings.py; only the median lengths name DESED's classes.
postprocess:
  median:
    fixed:
      Alarm_bell_ringing: &short {length: 0.32}
      Cat: *short
      Dishes: *short
      Dog: *short
      Speech: *short
      Blender: &long {length: 1.28}
      Electric_shaver_toothbrush: *long
      Frying: *long
      Running_water: *long
      Vacuum_cleaner: *long
