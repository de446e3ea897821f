/* The cores that this process may use, as in base/host.py. net.c includes this. */

#define MOST_CPUS 8192

/* Reads the numbers that a small file starts with, up to two. Returns how many there are. */
static int read_numbers(const char *folder, const char *name, long long numbers[2]) {
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    char text[64] = "", *at = fgets(text, sizeof text, file);
    fclose(file);
    int count = 0;
    while (at && count < 2 && *at >= '0' && *at <= '9') {
        for (numbers[count] = 0; *at >= '0' && *at <= '9'; at++)
            numbers[count] = 10 * numbers[count] + (*at - '0');
        count++, at += *at == ' ';
    }
    return count;
}

/* Counts the physical cores within the affinity. Each is known by its first CPU. */
static int own_cores(void) {
    cpu_set_t allowed[MOST_CPUS / CPU_SETSIZE];
    char is_counted[MOST_CPUS] = {0}, name[64];
    if (sched_getaffinity(0, sizeof allowed, allowed)) return 1;
    int count = 0;
    for (int cpu = 0; cpu < MOST_CPUS; cpu++) {
        if (!CPU_ISSET_S(cpu, sizeof allowed, allowed)) continue;
        long long first[2] = {cpu};
        snprintf(name, sizeof name, "cpu%d/topology/thread_siblings_list", cpu);
        read_numbers("/sys/devices/system/cpu", name, first);
        count += !is_counted[first[0] % MOST_CPUS];
        is_counted[first[0] % MOST_CPUS] = 1;
    }
    return count;
}

/* Whether a list with commas has the word "cpu". */
static int lists_cpu(char *list) {
    for (char *word; (word = strsep(&list, ","));)
        if (!strcmp(word, "cpu")) return 1;
    return 0;
}

/* Finds the cgroup that controls this process's CPU time in the hierarchy of one version. */
static int own_cgroup(const char *proc, int is_version_2, char path[PATH_MAX]) {
    char line[PATH_MAX];
    snprintf(line, sizeof line, "%s/cgroup", proc);
    FILE *file = fopen(line, "re");
    int is_found = 0;
    while (file && !is_found && fgets(line, sizeof line, file)) {
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":");
        is_found = rest && (is_version_2 ? !*controllers : lists_cpu(controllers));
        if (is_found) strcpy(path, strsep(&rest, "\n"));
    }
    if (file) fclose(file);
    return is_found;
}

/* Undoes the octal escapes of a path in mountinfo. */
static char *unescaped(char *path) {
    char *to = path;
    for (const char *at = path; *at; to++) {
        int is_escape = *at == '\\' && strspn(at + 1, "01234567") >= 3;
        *to = is_escape ? (char)((at[1] - '0') << 6 | (at[2] - '0') << 3 | (at[3] - '0')) : *at;
        at += is_escape ? 4 : 1;
    }
    *to = 0;
    return path;
}

/* Returns the whole CPUs' worth of time that one cgroup allows, but no more than `cores`. */
static int within_quota(const char *folder, int cores) {
    long long limit[2], period[2];
    if (read_numbers(folder, "cpu.max", limit) < 2) {
        if (!read_numbers(folder, "cpu.cfs_quota_us", limit)) return cores;
        if (!read_numbers(folder, "cpu.cfs_period_us", period)) return cores;
        limit[1] = period[0];
    }
    return limit[1] && limit[0] / limit[1] < cores ? (int)(limit[0] / limit[1]) : cores;
}

/* Likewise, for the tightest cgroup round this process. */
static int within_quotas(const char *proc, int cores) {
    char own[PATH_MAX], folder[PATH_MAX], *line = NULL;
    size_t room = 0;
    snprintf(folder, sizeof folder, "%s/mountinfo", proc);
    FILE *mounts = fopen(folder, "re");
    while (mounts && getline(&line, &room, mounts) > 0) {
        char *kind = strstr(line, " - cgroup"), *rest = line, *fields[5];
        if (!kind) continue;
        int is_version_2 = !strncmp(kind, " - cgroup2 ", 11);
        line[strcspn(line, "\n")] = 0;
        if (!is_version_2 && !lists_cpu(strrchr(kind, ' ') + 1)) continue;
        for (int n = 0; n < 5; n++) fields[n] = strsep(&rest, " ");
        if (!fields[4] || !own_cgroup(proc, is_version_2, own)) continue;
        /* A container's mount holds only what is beneath its root, and may not show the way. */
        const char *root = unescaped(fields[3]), *mount = unescaped(fields[4]);
        size_t skipped = strcmp(root, "/") ? strlen(root) : 0, top = strlen(mount);
        int is_shown = !strncmp(own, root, skipped) && own[skipped] == '/' && !strstr(own, "/..");
        if (snprintf(folder, PATH_MAX, "%s%s", mount, is_shown ? own + skipped : "") >= PATH_MAX)
            continue;
        for (char *end = folder + strlen(folder); end; end = strrchr(folder + top, '/')) {
            *end = 0;
            cores = within_quota(folder, cores);
        }
    }
    free(line);
    if (mounts) fclose(mounts);
    return cores;
}

static int usable_cores(void) {
    int cores = within_quotas("/proc/self", own_cores());
    return cores > 1 ? cores : 1;
}
