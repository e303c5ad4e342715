def snapshot_svg(s):
    return "<!-- streamprof "
